//! A flood of wrong passwords from another address.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use rustix::net::{self, AddressFamily, SocketType};

use super::{HTPASSWD, Shell, urls};

/// Returns the whole answer.
fn guess_as_a_stranger(server: SocketAddr, password: usize) -> String {
    let socket = net::socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
    net::bind(&socket, &SocketAddr::from(([127, 0, 0, 2], 0))).unwrap();
    net::connect(&socket, &server).unwrap();
    let (mut stream, mut answer) = (TcpStream::from(socket), String::new());
    let pair = BASE64_STANDARD.encode(format!("ada:{password}"));
    let request = format!("GET /admin/v2/tenants HTTP/1.0\r\nAuthorization: Basic {pair}\r\n\r\n");
    stream.write_all(request.as_bytes()).unwrap();
    stream.read_to_string(&mut answer).unwrap();
    answer
}

#[test]
fn guessing_is_cut_off_and_keeps_a_known_address_out_of_neither_port() {
    let shell = Shell::with_tokens();
    shell.write("users", HTPASSWD);
    let server = shell.serve("--set auth.htpasswd_file=users");
    let ((url, admin), ada) = (urls(&server), "GEMINGA_PASSWORD=x --user ada");
    shell.run(&format!(
        "admin {admin} --token-file root.jwt permissions grant ada produce --namespace public/default"
    ));
    let commands = [
        format!("produce orders hello {url} {ada}"),
        format!("admin topics list public/default {admin} {ada}"),
    ];
    shell.run(&commands[0]);

    let mut answers = (0..1000).map(|it| guess_as_a_stranger(server.http_address, it));
    for command in commands {
        let cut_off = answers.find(|answer| !answer.contains(" 401 ")).unwrap();
        assert!(
            cut_off.contains(" 503 ") && cut_off.contains("Too many wrong passwords"),
            "{cut_off}"
        );
        shell.run(&command);
    }
}
