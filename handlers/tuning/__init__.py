"""Finds the fastest executable for this machine that stays close to fp32."""
