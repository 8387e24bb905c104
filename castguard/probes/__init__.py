"""Measurements inside a converted graph. They explain a verdict, and never decide one."""
