"""What every other layer needs: errors, limits, options, arrays and origins."""
