//! Holds a session's commands to what its client may do.

use super::session::Session;
use crate::BrokerError;
use crate::permission::Need;

impl Session {
    pub(super) async fn authorize(&self, need: impl FnOnce() -> Need) -> Result<(), BrokerError> {
        match &self.outbox.client.principal {
            // Boxed, so that a server without authentication has no larger tasks for it.
            Some(principal) => {
                Box::pin(self.broker.topics.catalog.authorize(principal, &need())).await
            }
            None => Ok(()),
        }
    }

    /// Attaches a producer or consumer, if the client has what that needs. A revocation closes only
    /// those that are attached already, so after one that came meanwhile it is checked again.
    pub(super) async fn attach_if_authorized<T>(
        &self,
        need: impl Fn() -> Need,
        attach: impl AsyncFnOnce() -> Result<T, BrokerError>,
        detach: impl FnOnce(&T),
    ) -> Result<T, BrokerError> {
        let changes = self.broker.topics.policy_changes();
        self.authorize(&need).await?;
        let attached = attach().await;
        if changes != self.broker.topics.policy_changes()
            && let Err(refusal) = self.authorize(need).await
        {
            if let Ok(attached) = &attached {
                detach(attached);
            }
            return Err(refusal);
        }
        attached
    }
}
