"""Rotary."""
