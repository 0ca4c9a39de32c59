"""Quantised weight formats."""
