"""Choosing a bandwidth from data."""
