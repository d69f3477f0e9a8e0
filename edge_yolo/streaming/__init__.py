"""From sources to results: feeds, the scheduler, and the stages that each frame passes."""
