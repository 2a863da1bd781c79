"""Turns objects and HLO into records. It only looks, and only at metadata."""
