"""A model and its data become a problem for the engine, and the answer becomes a fit."""
