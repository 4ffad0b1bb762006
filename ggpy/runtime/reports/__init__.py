"""What a plan tells about itself: `explain`, the drawings and the profile. None runs in a call."""
