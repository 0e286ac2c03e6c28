"""The Lemon Market: buyers of used cars, among sellers of whom some are fakes."""
