"""Compare dnsguard with other detectors under simulated attacks. No packet is ever sent."""
