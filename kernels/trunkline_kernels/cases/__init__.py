"""The cases on which every back end is compared with the reference."""
