"""Generated from proto/retinue/v1 by generate.py. Do not edit."""
