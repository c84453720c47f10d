"""The one step: schedule, draft, verify, commit."""
