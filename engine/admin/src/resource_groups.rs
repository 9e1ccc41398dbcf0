//! Resource groups: rates that many namespaces share.

use crate::Api;
use crate::access::Routes;

pub(crate) fn routes() -> Routes<Api> {
    Routes::new()
}
