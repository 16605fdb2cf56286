"""Runs across real sites, over any link that carries bytes. `fedtail.flower` supplies one."""
