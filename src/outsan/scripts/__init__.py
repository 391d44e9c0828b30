"""Running a user's command in a confined child, and getting hold of its trainers. It knows no rule."""
