//! What a profile needs of a running backend.

use super::config::Backend;
use crate::Result;

/// The profile itself times scopes on the host. A backend adds device work.
pub trait Tracer: Send + Sync {
    fn backend(&self) -> Backend;

    /// Waits for the work that was queued.
    fn wait_for_devices(&self) -> Result<()> {
        Ok(())
    }

    /// Adds the work that has finished to the recording.
    fn flush(&self) -> Result<()> {
        Ok(())
    }

    /// Adds all remaining work, and stops tracing.
    fn stop(&self) -> Result<()> {
        Ok(())
    }

    /// After `stop`, takes the tracing library's hooks out of the driver.
    fn detach(&self) -> Result<()> {
        Ok(())
    }
}
