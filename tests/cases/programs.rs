//! Programs that we did not write, run unmodified.

use ferroce_tests::{Case, Guest, Output, Provider, Release, Result, ensure};

/// A server and its client.
#[derive(Clone)]
struct Exchange {
    name: String,
    server: String,
    client: String,
    /// What the client prints once the work is done, with runs of spaces as one.
    proof: String,
}

impl Exchange {
    fn new(name: &str, server: &str, client: &str, proof: &str) -> Self {
        let [name, server, client, proof] = [name, server, client, proof].map(String::from);
        Self {
            name: format!("programs::{name}"),
            server,
            client,
            proof,
        }
    }

    /// A program that is the client when it is given a host.
    fn symmetric(program: &str, variant: &str, common: &str, proof: &str) -> Self {
        let name = format!("{program}{}", variant.replace(' ', ""));
        let server = format!("{program} {common} {variant}");
        Self::new(&name, &server, &format!("{server} $PEER"), proof)
    }

    fn on_one_guest(self) -> Case {
        Case::new(self.name.clone(), move |guest| {
            let script = format!(
                "fail_on_lost_acknowledgement &\nserve_and_connect '{} >&2' '{}'",
                self.server, self.client
            );
            past_others_races(|| {
                guest.end_jobs()?;
                prints(&guest.run(&script)?, &self.proof)
            })
        })
    }

    /// Each guest takes each role, the second guest on stock.
    fn against_stock(self) -> Case {
        Case::pair(
            format!("{}::against_stock", self.name),
            move |ferroce, stock| {
                stock.serve(Provider::Stock);
                past_others_races(|| self.across(ferroce, stock))?;
                past_others_races(|| self.across(stock, ferroce))
            },
        )
    }

    fn across(&self, server: &mut Guest, client: &mut Guest) -> Result<()> {
        server.end_jobs()?;
        let serving = server.spawn(&self.server)?;
        server.run("await listening")?;
        prints(&client.run(&self.client)?, &self.proof)?;
        server.wait(serving)?.success().map(drop)
    }

    fn for_siw(mut self) -> Self {
        self.name = format!("siw::{}", self.name);
        self
    }
}

/// Failures that stock has just as often. These alone are tried again.
const OTHERS_RACES: [&str; 3] = [
    // With -R, perftest's client can be ready for its second connection before the server listens.
    "Failed to connect RDMA CM events",
    // See `fail_on_lost_acknowledgement`.
    "the kernel keeps resending to a QP that has disconnected",
    // ucmatose's server sends first, which siw refuses if it reads that together with the reply.
    "cmatose: event: RDMA_CM_EVENT_CONNECT_ERROR, error: -22",
];

fn past_others_races(mut attempt: impl FnMut() -> Result<()>) -> Result<()> {
    let is_known = |error: &str| OTHERS_RACES.iter().any(|race| error.contains(race));
    for _ in 0..5 {
        match attempt() {
            Err(error) if is_known(&error.to_string()) => {}
            verdict => return verdict,
        }
    }
    attempt()
}

fn prints(output: &Output, proof: &str) -> Result<()> {
    let words: Vec<_> = output.stdout.split_whitespace().collect();
    ensure!(
        words.join(" ").contains(proof),
        "no `{proof}` in the output; {output}"
    );
    Ok(())
}

pub fn cases() -> Vec<Case> {
    let mut cases = Vec::from(listings("programs", "InfiniBand"));
    cases.extend(connection_manager().map(Exchange::on_one_guest));
    cases.extend(pingpongs());
    cases.extend(perftests());
    cases.push(
        Case::script("programs::dropped_in", DROPPED_IN)
            .bare()
            .spoils_guest(),
    );

    cases.extend(listings("siw::programs", "iWARP").map(Case::siw));
    let perftests = [
        "send_bw",
        "send_lat",
        "write_bw",
        "write_lat",
        "read_bw",
        "read_lat",
    ];
    let perftests = perftests.map(|test| perftest(test, "-R"));
    for exchange in connection_manager()
        .into_iter()
        .chain(perftests)
        .map(Exchange::for_siw)
    {
        cases.push(exchange.clone().on_one_guest().siw());
        cases.push(exchange.against_stock().siw().slow());
    }
    cases
}

fn listings(area: &str, transport: &'static str) -> [Case; 2] {
    [
        Case::script(format!("{area}::ibv_devices"), "ibv_devices | grep -w $DEV"),
        Case::new(format!("{area}::ibv_devinfo"), move |guest| {
            let ours = guest.run("ibv_devinfo -v")?;
            prints(&ours, &format!("transport: {transport}"))?;
            prints(&ours, "state: PORT_ACTIVE")?;
            // Only ferroce has a clock to report.
            let stock = guest.run("with_stock ibv_devinfo -v")?.stdout;
            for line in stock.lines().filter(|line| !line.contains("not supported")) {
                ensure!(
                    ours.stdout.lines().any(|our| our == line),
                    "stock has `{line}`; {ours}"
                );
            }
            Ok(())
        }),
    ]
}

fn connection_manager() -> [Exchange; 3] {
    [
        Exchange::new(
            "rping",
            "rping -s -C 100 -S 10000 -V",
            "rping -c -a $PEER -C 100 -S 10000 -V -v | cut -c -40",
            "ping data: rdma-ping-99: ",
        ),
        Exchange::new(
            "rdma_server",
            "rdma_server",
            "rdma_client -s $PEER",
            "rdma_client: end 0",
        ),
        Exchange::new(
            "ucmatose",
            "ucmatose -c 4",
            "ucmatose -c 4 -s $PEER",
            "return status 0",
        ),
    ]
}

fn pingpongs() -> Vec<Case> {
    let variants = [
        ("rc", ""),
        ("rc", "-e"),
        ("rc", "-N"),
        ("rc", "-c"),
        ("rc", "-t"),
        ("uc", ""),
        ("ud", ""),
        ("srq", ""),
    ];
    let case = |(kind, variant)| {
        let program = format!("ibv_{kind}_pingpong");
        let common = "-d $DEV -g $GID -n 200";
        Exchange::symmetric(&program, variant, common, "200 iters in").on_one_guest()
    };
    variants.into_iter().map(case).collect()
}

fn perftest(test: &str, variant: &str) -> Exchange {
    // The size and the count begin the row of results.
    let (size, proof) = match test {
        _ if test.starts_with("atomic") => ("", " 8 128 "),
        _ if variant.contains("-I") => ("-s 64", " 64 128 "),
        _ if variant.contains("UD") => ("-s 2048", " 2048 128 "),
        _ => ("-s 8192", " 8192 128 "),
    };
    let common = format!("-d $DEV -x $GID -F -n 128 {size}");
    Exchange::symmetric(&format!("ib_{test}"), variant, &common, proof)
}

fn perftests() -> Vec<Case> {
    let mut cases = Vec::new();
    for operation in ["send", "write", "read", "atomic"] {
        for measure in ["bw", "lat"] {
            let test = format!("{operation}_{measure}");
            let one_way = matches!(operation, "send" | "write");
            let variants = [
                ("", true),
                ("-R", true),
                ("-e", operation != "write"),
                ("-b", measure == "bw"),
                ("-l 16", measure == "bw"),
                ("-I 64", one_way),
                ("-c UC", one_way),
                ("-c UD", operation == "send"),
                ("--use-srq", operation == "send"),
            ];
            for (variant, _) in variants.into_iter().filter(|(_, applies)| *applies) {
                let case = perftest(&test, variant).on_one_guest();
                let quick = variant.is_empty() || test == "send_bw";
                cases.push(if quick { case } else { case.slow() });
            }
        }
    }
    let lock_free = ["send_bw", "write_bw"].map(|test| perftest(test, "--no_lock").on_one_guest());
    cases.extend(lock_free.map(|case| case.on(&[Release::Debian13, Release::Sid])));
    cases
}

/// With no variable set, the configuration file and the library are all that it takes.
const DROPPED_IN: &str = r#"
providers=$(dirname /usr/lib/*/libibverbs/librxe-rdmav*.so)
rm "$providers"/librxe-rdmav*.so /etc/libibverbs.d/rxe.driver
modprobe -a rdma_rxe rdma_ucm ib_uverbs
rdma link add rxe0 type rxe netdev eth0
ibv_devinfo && fail "another provider serves rxe0"
cp -P /build/release/libferroce*.so "$providers"
cp /repo/etc/libibverbs.d/ferroce.driver /etc/libibverbs.d
serve_and_connect 'rping -s -C 10 -V' 'rping -c -a $ADDR -C 10 -V -v | grep rdma-ping-9:'
"#;
