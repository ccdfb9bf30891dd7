"""Looks at a running job from outside. It only reads: no rank is signalled, paused or changed."""
