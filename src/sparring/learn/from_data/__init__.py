"""The learners that fit any kind of policy to a step table, a file for each, and what they share."""
