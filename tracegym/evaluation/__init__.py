"""What a set of episodes shows: results, their statistics, comparisons, and what they were measured with."""
