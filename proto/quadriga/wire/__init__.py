"""What the service and the workers share: job settings, bundles, security and transport."""
