"""The built-in passes. The core finds them by entry point and never imports one."""
