"""Drawing random window units, and keeping those that earn their cycles."""
