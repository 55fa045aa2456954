"""Generated assembly for Armv6-M, which has only the 16-bit Thumb instructions."""
