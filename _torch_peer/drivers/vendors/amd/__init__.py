"""AMD: HIP, and the kernel driver's sysfs for the wiring."""
