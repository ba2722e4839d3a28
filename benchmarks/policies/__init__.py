"""Policy gradients, cloning and DAgger, beside Stable-Baselines3 and imitation."""
