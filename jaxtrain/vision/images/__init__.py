"""What the tasks on labelled images share: their settings, preprocessing and examples."""
