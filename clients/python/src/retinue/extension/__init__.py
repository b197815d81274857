"""Serving plain functions as an `ExtensionService`."""
