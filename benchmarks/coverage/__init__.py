"""How often each interval holds the truth, and each test rejects a true null, in simulation."""
