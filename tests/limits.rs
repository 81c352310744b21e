//! What one tenant's objects may cost the manager.
