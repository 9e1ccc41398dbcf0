//! `geminga admin permissions` and `resource-groups`.

use serde_json::{Value, json};

use super::{Shell, urls};

#[test]
fn a_tenants_admin_grants_and_revokes() {
    let shell = Shell::with_tokens();
    shell.issue("owner");
    let server = shell.serve("");
    let (url, admin) = urls(&server);
    let by = |role: &str, words: &str| format!("admin {words} {admin} --token-file {role}.jwt");
    let owner = |words: &str| shell.run(&by("owner", &format!("permissions {words}")));
    let ada = |words: &str| format!("{words} {url} --token-file ada.jwt");
    let (produce, consume) = (
        ada("produce acme/shop/t hi"),
        ada("consume acme/shop/t -n 1 -s audit"),
    );
    shell.run(&by("root", "tenants create acme --admin-roles other"));
    shell.assert_fails(&by("owner", "namespaces create acme/shop"), 6, "403");
    shell.run(&by("root", "tenants update acme --admin-roles other,owner"));
    shell.run(&by("owner", "namespaces create acme/shop"));

    shell.assert_fails(&produce, 6, "not authorized");
    owner("grant ada produce --namespace acme/shop");
    let granted = owner("grant ada consume --namespace acme/shop");
    assert_eq!(granted, "On the namespace, ada may consume, produce.\n");
    shell.run(&produce);
    owner("grant bob consume,produce --topic acme/shop/t");
    owner("grant-subscription audit bob eve --namespace acme/shop");
    shell.assert_fails(&consume, 6, "audit");
    assert_eq!(
        serde_json::from_str::<Value>(&owner("list --topic acme/shop/t --json")).unwrap(),
        json!({
            "topic": { "permissions": { "bob": ["produce", "consume"] } },
            "namespace": {
                "permissions": { "ada": ["produce", "consume"] },
                "permissions/subscription": { "audit": ["bob", "eve"] },
            },
        })
    );

    owner("revoke-subscription audit eve --namespace acme/shop");
    let opened = owner("revoke-subscription audit bob --namespace acme/shop");
    assert!(opened.contains("open to every role"), "{opened}");
    owner("revoke ada produce --namespace acme/shop");
    shell.assert_fails(&produce, 6, "not authorized");
    assert_eq!(shell.run(&consume), "hi\n");
    shell.assert_fails(
        &by("owner", "permissions revoke ada --topic acme/shop/t"),
        3,
        "no such grant",
    );
    owner("revoke ada --namespace acme/shop");
    shell.assert_fails(&consume, 6, "not authorized");
    server.stop();
}

#[test]
fn a_resource_group_is_made_changed_joined_and_deleted() {
    let shell = Shell::with_tokens();
    let server = shell.serve("");
    let admin = format!("admin {} --token-file root.jwt", urls(&server).1);
    let groups = |words: &str| format!("{admin} resource-groups {words}");
    shell.assert_fails(&groups("update gold --publish-messages 5"), 3, "");
    shell.run(&groups(
        "create gold --publish-messages 1000 --publish-bytes 2MiB",
    ));
    shell.assert_fails(&groups("create gold"), 4, "exists");
    shell.run(&groups(
        "update gold --publish-messages 0 --dispatch-messages 50",
    ));
    let listed = shell.run(&groups("list"));
    let row: Vec<_> = listed.lines().nth(1).unwrap().split_whitespace().collect();
    assert_eq!(row, ["gold", "-", "2.0", "MiB/s", "50/s", "-"]);

    shell.run(&groups("assign gold --tenant public"));
    let applied =
        format!("{admin} policies get resourcegroup --namespace public/default --applied");
    assert_eq!(shell.run(&applied), "\"gold\"\n");
    shell.assert_fails(&groups("delete gold"), 1, "");
    shell.run(&groups("unassign --tenant public"));
    shell.run(&groups("delete gold"));
    assert_eq!(shell.run(&groups("list --json")), "{}\n");
    server.stop();
}
