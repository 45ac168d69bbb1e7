"""Whole programs: their one form, its evaluator without data, and recording them."""
