//! Making a subscription replicated, at the word of a consumer, an operator or another cluster.

use std::rc::Rc;

use super::{Start, SubscriptionSpec};
use crate::BrokerError;
use crate::subscription::{Replicated, Subscription};
use crate::topic::Topic;

impl Topic {
    /// The caller holds `changes`.
    pub(super) async fn replicate_subscription(
        &self,
        subscription: &Subscription,
        wanted: bool,
    ) -> Result<(), BrokerError> {
        if subscription.is_replicated() == wanted {
            return Ok(());
        }
        if !subscription.durable {
            return Err(BrokerError::Inapplicable(
                "A reader's subscription ends with it, and cannot be replicated".into(),
            ));
        }
        (subscription.set_replicated(self, Replicated::new_if(wanted))).await?;
        self.speak_for(subscription);
        Ok(())
    }

    /// Creates another cluster's subscription, whether or not consumers may. The caller holds `changes`.
    pub(in crate::topic) async fn adopt_subscription(
        self: &Rc<Self>,
        name: &str,
        cluster: &str,
    ) -> Result<Rc<Subscription>, BrokerError> {
        self.check_open()?;
        if let Ok(found) = self.subscription(name) {
            return Ok(found);
        }
        let wanted = SubscriptionSpec::new(name.into(), true, Start::EARLIEST)?;
        let start = self.starting_point(&wanted).await?;
        let adopted = Replicated::Adopted {
            exempt_below: self.replicated_since(cluster).unwrap_or_default(),
            lacks_below: self.log.start(),
        };
        (self.add_subscription(name, true, &start, &wanted.properties, adopted)).await
    }
}
