"""The compile itself: the stages in order, and the check of what ships."""
