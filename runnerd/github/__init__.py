"""Everything that talks to GitHub: REST, authentication, polling and the webhook."""
