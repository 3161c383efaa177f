"""Collectors and explorers: how real steps are spent."""
