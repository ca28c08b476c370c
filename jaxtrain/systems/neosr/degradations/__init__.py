"""Real-ESRGAN's degradations (Wang et al., 2021), inside the compiled step."""
