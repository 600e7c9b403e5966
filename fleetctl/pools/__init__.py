"""Carrying out the planner's decisions about pools: filling hosts to their targets, and rolling out a new revision."""
