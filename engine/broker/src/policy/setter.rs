//! Who set a limit. One that a superuser set binds the tenant's admins, at its level and below.
//!
//! A level lists the limits that its tenant's admins set. All others are a superuser's.

use serde_json::{Map, Value};

use super::Policy;

/// Kept among a level's policies.
pub(super) const SET_BY_ADMINS: &str = "setByTenantAdmins";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Setter {
    Superuser,
    TenantAdmin,
}

impl Setter {
    /// `None` if it is not set there.
    pub(super) fn of(policy: &Policy, policies: &Map<String, Value>) -> Option<Self> {
        policies.get(policy.name)?;
        let listed = policies.get(SET_BY_ADMINS).and_then(Value::as_array);
        Some(
            match listed.into_iter().flatten().any(|it| it == policy.name) {
                true => Self::TenantAdmin,
                false => Self::Superuser,
            },
        )
    }

    /// Call it after the policy has been set or removed.
    pub(super) fn sign(self, policy: &Policy, policies: &mut Map<String, Value>) {
        let mut listed = match policies.remove(SET_BY_ADMINS) {
            Some(Value::Array(names)) => names,
            _ => Vec::new(),
        };
        listed.retain(|name| name != policy.name);
        if self == Self::TenantAdmin && policy.is_limit && policies.contains_key(policy.name) {
            listed.push(policy.name.into());
        }
        if !listed.is_empty() {
            policies.insert(SET_BY_ADMINS.into(), listed.into());
        }
    }
}
