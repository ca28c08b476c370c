"""Pairs of low-quality (LQ) images and their ground truth (GT), for super-resolution."""
