//! The server's token and limits, and clients and servers that are not ours.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use socket2::{Domain, Socket, Type};

use super::*;
use crate::ErrorKind::{Bootstrap, TimedOut};
use crate::bootstrap::Member;
use crate::bootstrap::server::{ANY_LOCAL_PORT, Limits};
use crate::bootstrap::settings::Settings;
use crate::bootstrap::socket;
use crate::bootstrap::wire::{HEADER, Reply, Request, VERSION};

fn serve_with(only_job: Option<&str>, change: impl FnOnce(&mut Limits)) -> (Server, Config) {
    let mut limits = Limits::default();
    change(&mut limits);
    let listener = socket::listen(ANY_LOCAL_PORT.parse().unwrap()).unwrap();
    let settings = Settings::new(&Config::new()).unwrap();
    let server = Server::serve(vec![listener], &settings, only_job, limits).unwrap();
    let config = Config::new().bootstrap(&server.address().to_string());
    (server, config)
}

fn connect_and_send(server: &Server, bytes: &[u8]) -> TcpStream {
    let mut stream = TcpStream::connect(server.address()).unwrap();
    stream.write_all(bytes).unwrap();
    stream
}

/// Blocks until the server closes `stream`, which is a reset if it left bytes unread.
#[track_caller]
fn assert_closed(mut stream: TcpStream) {
    assert_eq!(stream.read(&mut [0]).unwrap_or(0), 0);
}

#[test]
fn it_listens_on_loopback_and_elsewhere_only_with_a_token() {
    assert!(serve().0.address().ip().is_loopback());
    let open = Config::new().bootstrap("0.0.0.0:0");
    assert_fails(Server::start(&open), Bootstrap, "FABWIRE_BOOTSTRAP_TOKEN");
    assert_fails(Job::new("job", &open).join(), Bootstrap, "needs a token");
}

#[test]
fn a_port_that_is_taken_is_named() {
    let (server, config) = serve();
    let address = server.address().to_string();
    assert_fails(Server::start(&config), Bootstrap, &address);
}

#[test]
fn a_wrong_or_missing_token_neither_joins_nor_changes_members() {
    let server = Server::start(&Config::new().bootstrap_token("secret")).unwrap();
    let config = Config::new().bootstrap(&server.address().to_string());
    let wrong = ["secreT", "secre", "secrets"].map(|token| config.clone().bootstrap_token(token));
    for config in wrong.iter().chain([&config]) {
        let job = Job::new("job", config);
        assert_fails(job.join(), Bootstrap, "refused the token");
        let added = job.add_member(Member::new("a"));
        assert_fails(added, Bootstrap, "refused the token");
    }
    let worker = Job::new("job", &config.bootstrap_token("secret")).join();
    assert!(!format!("{:?}", worker.unwrap()).contains("secret"));
}

#[test]
fn silent_and_garbled_clients_hold_up_nobody() {
    let (server, config) = serve();
    let frame = Request::Check.encode();
    let _silent = [&[], &frame[..3], &frame[..HEADER]].map(|it| connect_and_send(&server, it));
    let oversize = Request::Gather(vec![0; 2000]).encode();
    let unknown = [&frame[..HEADER], &[200]].concat();
    for garbage in [&b"GET / HTTP/1.1\r\n\r\n"[..], &oversize, &unknown] {
        assert_closed(connect_and_send(&server, garbage));
    }
    together(join_all("job", &config, 2), |it| it.barrier().unwrap());
}

#[test]
fn an_idle_client_is_closed_but_a_worker_that_computes_is_not() {
    let (server, config) = serve_with(None, |limits| limits.idle = Duration::from_secs(1));
    let workers = join_all("job", &config, 2);
    // It came after the workers, so they have been silent for longer than the limit too.
    assert_closed(connect_and_send(&server, b""));
    together(workers, |worker| worker.barrier().unwrap());
}

#[test]
fn at_the_connection_limit_strangers_make_way_and_workers_stay() {
    let (server, config) = serve_with(None, |limits| {
        limits.connections = 2;
        limits.idle = Duration::from_secs(3600);
    });
    let strangers = [(); 2].map(|()| connect_and_send(&server, b""));
    let workers = join_all("job", &config, 2);
    strangers.into_iter().for_each(assert_closed);
    assert_closed(connect_and_send(&server, b""));
    together(workers, |worker| worker.barrier().unwrap());
}

#[test]
fn at_the_job_limit_only_vacant_jobs_are_forgotten() {
    let (_server, config) = serve_with(None, |limits| limits.jobs = 1);
    let [first, second] = ["first", "second"].map(|name| Job::new(name, &config));
    first.add_member(Member::new("a")).unwrap();
    assert_fails(second.join(), Bootstrap, "maximum of 1 jobs");
    first.set_members(&[]).unwrap();
    second.join().unwrap();
}

#[test]
fn a_server_that_rank_zero_hosts_refuses_other_jobs() {
    let (_server, config) = serve_with(Some("mine"), |_| {});
    assert_fails(Job::new("yours", &config).join(), Bootstrap, "another job");
    Job::new("mine", &config).join().unwrap();
}

#[test]
fn a_client_of_another_version_is_told_both_versions() {
    let (server, _) = serve();
    let mut stream = connect_and_send(&server, &Request::OtherVersion(VERSION + 1).encode());
    let mut header = [0; HEADER];
    stream.read_exact(&mut header).unwrap();
    let mut body = vec![0; u64::from_le_bytes(header) as usize];
    stream.read_exact(&mut body).unwrap();
    let Some(Reply::Failed(error)) = Reply::decode(&body) else {
        panic!("it was not refused");
    };
    assert_fails::<()>(Err(error), Bootstrap, "version 1 and this worker version 2");
}

#[test]
fn a_service_that_is_not_ours_is_reported() {
    let listener = TcpListener::bind(ANY_LOCAL_PORT).unwrap();
    let config = Config::new().bootstrap(&listener.local_addr().unwrap().to_string());
    let service = thread::spawn(move || {
        let (mut stream, _) = listener.accept().unwrap();
        stream.write_all(b"HTTP/1.1 400 Bad Request\r\n").unwrap();
        stream
    });
    assert_fails(Job::new("job", &config).join(), Bootstrap, "not a fabwire");
    service.join().unwrap();
}

#[test]
fn a_join_waits_for_a_server_that_starts_later() {
    // Bound but not listening: the port is ours, and refuses connections.
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    let any_port: std::net::SocketAddr = ANY_LOCAL_PORT.parse().unwrap();
    socket.bind(&any_port.into()).unwrap();
    let address = socket.local_addr().unwrap().as_socket().unwrap();
    let config = Config::new().bootstrap(&address.to_string());
    let job = Job::new("job", &config);

    thread::scope(|scope| {
        let patient = scope.spawn(|| job.join());
        let hasty = job.clone().timeout(BRIEF).join();
        assert_fails(
            hasty,
            TimedOut,
            &format!("no bootstrap server at {address}"),
        );
        assert_fails(job.members(), Bootstrap, "cannot reach");

        let settings = Settings::new(&config).unwrap();
        socket.set_nonblocking(true).unwrap();
        socket.listen(1).unwrap();
        let _server =
            Server::serve(vec![socket.into()], &settings, None, Limits::default()).unwrap();
        patient.join().unwrap().unwrap();
    });
}

#[test]
fn an_address_that_can_never_work_is_refused_without_waiting() {
    for (address, words) in [
        ("[fe80::1%nonesuch]:0", "no interface \"nonesuch\""),
        ("[::]:0", "needs a token"),
    ] {
        let job = Job::new("job", &Config::new().bootstrap(address));
        assert_fails(job.join(), Bootstrap, words);
    }
}

#[test]
fn a_name_of_loopback_stays_on_loopback_with_a_token_too() {
    let config = Config::new().bootstrap("LocalHost:0");
    let server = Server::start(&config.bootstrap_token("secret")).unwrap();
    assert!(server.address().ip().is_loopback());
}
