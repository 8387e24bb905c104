"""The runtimes that a model ships on: what each supports, and how to build and run there."""
