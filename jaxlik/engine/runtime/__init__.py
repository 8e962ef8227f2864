"""Devices, threads, processes, memory and compiled code."""
