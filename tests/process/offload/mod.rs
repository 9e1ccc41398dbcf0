//! Tiered storage. The tests that need a server are ignored, and `tests/stores` runs them.

mod contract;
mod faults;
mod policies;
mod proxy;
mod reading;
pub mod site;
mod store;

macro_rules! tests {
    ($(#[$mark:meta])* $name:ident: $kind:ident, $($module:ident::$story:ident),* $(,)?) => {
        tests!(@each [$(#[$mark])*] $name $kind $($module $story)*);
    };
    (@each $marks:tt $name:ident $kind:ident $($module:ident $story:ident)*) => {
        mod $name {
            $(tests!(@one $marks $kind $module $story);)*
        }
    };
    (@one [$($mark:tt)*] $kind:ident $module:ident $story:ident) => {
        #[test]
        $($mark)*
        fn $story() {
            super::$module::$story(super::store::Store::new(super::store::Kind::$kind));
        }
    };
}

tests! {
    directory: Directory,
    contract::keeps_the_contract,
    contract::a_missing_bucket_is_no_missing_object,
    reading::consumers_readers_and_seeks_cross_the_boundary,
}

tests! {
    #[ignore = "needs SeaweedFS"]
    s3: S3,
    contract::keeps_the_contract,
    contract::a_missing_bucket_is_no_missing_object,
    contract::a_wrong_key_is_reported_without_itself_and_can_be_replaced,
    contract::a_request_ends_in_time,
    reading::consumers_readers_and_seeks_cross_the_boundary,
    policies::a_namespace_may_have_a_bucket_of_its_own,
    policies::the_variables_of_aws_are_enough,
    faults::a_kill_at_each_request_of_an_offload_loses_nothing,
    faults::a_kill_at_each_request_of_a_deletion_leaves_no_object,
}

// Azure does not sign what it is sent, so it stores damage that S3 would refuse.
tests! {
    #[ignore = "needs Azurite"]
    azure: Azure,
    contract::keeps_the_contract,
    contract::a_missing_bucket_is_no_missing_object,
    contract::a_wrong_key_is_reported_without_itself_and_can_be_replaced,
    reading::consumers_readers_and_seeks_cross_the_boundary,
    faults::a_faulty_store_holds_up_only_what_needs_it,
}

// No emulator takes the plain PUT of Google's XML API. That API follows S3's, so these try our use
// of the client, without its signing.
tests! {
    #[ignore = "needs SeaweedFS"]
    google: Google,
    contract::keeps_the_contract,
    reading::consumers_readers_and_seeks_cross_the_boundary,
}
