"""Every job, on shapes that nothing was tuned on."""
