"""For links between datacentres: certificates, delay, and raw TCP to compare with."""
