//! Programs that we did not write, run unmodified.

use anyhow::anyhow;
use ferroce_tests::races::retry_after_known_races;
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

    fn script(&self) -> String {
        format!("serve_and_connect '{} >&2' '{}'", self.server, self.client)
    }

    fn on_one_guest(self) -> Case {
        Case::new(self.name.clone(), move |guest| {
            retry_after_known_races(|| {
                guest.end_jobs()?;
                prints(&guest.run(&self.script())?, &self.proof)
            })
        })
    }

    /// On the host, and in guests that have no RDMA module loaded. Nothing is tried again.
    fn on_the_direct_device(self) -> [Case; 2] {
        let case = Case::direct(self.name.clone(), move |direct| {
            prints(&direct.run(&self.script())?, &self.proof)
        });
        [case.clone(), case.in_guest()]
    }

    /// Each guest takes each role, the second guest on stock.
    fn against_stock(self) -> Case {
        Case::pair(
            format!("{}::against_stock", self.name),
            move |ferroce, stock| {
                stock.serve(Provider::Stock);
                retry_after_known_races(|| self.across(ferroce, stock))?;
                retry_after_known_races(|| self.across(stock, ferroce))
            },
        )
    }

    fn across(&self, server: &mut Guest, client: &mut Guest) -> Result<()> {
        server.end_jobs()?;
        let serving = server.spawn(&self.server)?;
        server.run("await listening")?;
        let called = client
            .run(&self.client)
            .map_err(|error| anyhow!("{error:#}\n-- the server\n{}", server.printed(serving)));
        prints(&called?, &self.proof)?;
        server.wait(serving)?.success().map(drop)
    }

    fn for_siw(mut self) -> Self {
        if self.client.starts_with("ucmatose") {
            self.client = format!("until_connect_error {}", self.client);
        }
        self.name = format!("siw::{}", self.name);
        self
    }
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
    cases.extend(pingpongs().map(Exchange::on_one_guest));
    for (exchange, quick) in perftests() {
        let case = exchange.on_one_guest();
        cases.push(if quick { case } else { case.slow() });
    }
    let lock_free = lock_free_perftests().map(Exchange::on_one_guest);
    cases.extend(lock_free.map(|case| case.on(&[Release::Debian13, Release::Sid])));
    cases.extend(direct_cases());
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

fn direct_cases() -> Vec<Case> {
    let listing = Case::direct("programs::ibv_devinfo", |direct| {
        let output = direct.run("ibv_devinfo -v")?;
        prints(
            &output,
            "state: PORT_ACTIVE (4) max_mtu: 4096 (5) active_mtu: 4096",
        )?;
        prints(&output, "GID[ 1]: ::ffff:127.0.0.1, RoCE v2")
    });
    let mut cases = vec![listing.clone(), listing.in_guest()];
    let through_librdmacm = connection_manager().into_iter().chain(more_of_librdmacm());
    cases.extend(through_librdmacm.flat_map(Exchange::on_the_direct_device));
    for exchange in pingpongs().chain(perftests().into_iter().map(|(exchange, _)| exchange)) {
        let [on_host, in_guest] = exchange.on_the_direct_device();
        cases.extend([on_host, in_guest.slow()]);
    }
    // The host's perftest may be too old for these.
    for [_, in_guest] in lock_free_perftests().map(Exchange::on_the_direct_device) {
        cases.push(in_guest.slow());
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
            prints(&ours, "max_cqe: 4194303")?;
            // Only ferroce has a clock to report, and large CQs.
            let stock = guest.run("with_stock ibv_devinfo -v")?.stdout;
            let is_shared =
                |line: &&str| !line.contains("not supported") && !line.contains("max_cqe");
            for line in stock.lines().filter(is_shared) {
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

fn more_of_librdmacm() -> [Exchange; 7] {
    let rping = |name, address| {
        let options = format!("-a {address} -C 3 -V");
        let (server, client) = (
            format!("rping -s {options}"),
            format!("rping -c {options} -v"),
        );
        Exchange::new(name, &server, &client, "ping data: rdma-ping-2: ")
    };
    [
        rping("rping::ipv6", "::1"),
        rping("rping::own_qp", "127.0.1.1 -q"),
        Exchange::new(
            "ucmatose-m",
            "ucmatose -m",
            "ucmatose -m -s $PEER",
            "return status 0",
        ),
        Exchange::new(
            "udaddy",
            "udaddy -c 4",
            "udaddy -c 4 -s $PEER",
            "return status 0",
        ),
        // Both pause for three seconds after they join, and the receiver ends only with all data.
        Exchange::new(
            "mckey",
            "touch listening; mckey -m 239.1.2.3 -b $ADDR",
            "mckey -m 239.1.2.3 -b $ADDR -s",
            "return status 0",
        ),
        Exchange::new(
            "rstream",
            "rstream -T v -S 100000 -C 10 -I 3",
            "rstream -T v -S 100000 -C 10 -I 3 -s $PEER",
            "custom 97k 10 3",
        ),
        // Newer releases have other options, and older servers never end by themselves.
        Exchange::new(
            "cmtime",
            "if [[ $(cmtime -h 2>&1 || :) == *controller* ]]; then cmtime -c 100 -L -C $ADDR -b $ADDR
             else cmtime -c 100 & await test -e done; fi",
            "if [[ $(cmtime -h 2>&1 || :) == *controller* ]]; then cmtime -c 100 -C $PEER -b $ADDR
             else cmtime -c 100 -s $PEER; touch done; fi",
            "disconnect",
        ),
    ]
}

fn pingpongs() -> impl Iterator<Item = Exchange> {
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
    let exchange = |(kind, variant)| {
        let program = format!("ibv_{kind}_pingpong");
        let common = "-d $DEV -g $GID -p ${PORT-18515} -n 200";
        Exchange::symmetric(&program, variant, common, "200 iters in")
    };
    variants.into_iter().map(exchange)
}

fn perftest(test: &str, variant: &str) -> Exchange {
    // The size and the count begin the row of results.
    let (size, proof) = match test {
        _ if test.starts_with("atomic") => ("", " 8 128 "),
        _ if variant.contains("-I") => ("-s 64", " 64 128 "),
        _ if variant.contains("UD") => ("-s 2048", " 2048 128 "),
        _ => ("-s 8192", " 8192 128 "),
    };
    let common = format!("-d $DEV -x $GID -p ${{PORT-18515}} -F -n 128 {size}");
    Exchange::symmetric(&format!("ib_{test}"), variant, &common, proof)
}

/// Each with whether `make test` runs it on the kernel's device.
fn perftests() -> Vec<(Exchange, bool)> {
    let mut exchanges = Vec::new();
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
                let quick = variant.is_empty() || test == "send_bw";
                exchanges.push((perftest(&test, variant), quick));
            }
        }
    }
    exchanges
}

fn lock_free_perftests() -> [Exchange; 2] {
    ["send_bw", "write_bw"].map(|test| perftest(test, "--no_lock"))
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
