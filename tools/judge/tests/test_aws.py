from dataclasses import replace

from judge.calls import Call

from .support import Case

EC2, ELB, ELBV2, STS = "2016-11-15", "2012-06-01", "2015-12-01", "2011-06-15"


def ask(action: str, version: str, form: str = "") -> Call:
    return Call("aws", "POST", "/", body=f"Action={action}&Version={version}&{form}".encode())


def instances(item: str) -> Call:
    reply = (
        f'<DescribeInstancesResponse xmlns="http://ec2.amazonaws.com/doc/{EC2}/">'
        f"<requestId>1</requestId><reservationSet><item><instancesSet>{item}</instancesSet></item>"
        "</reservationSet></DescribeInstancesResponse>"
    )
    return replace(ask("DescribeInstances", EC2), status=200, reply=reply.encode())


def refusal(status: int, code: str) -> Call:
    reply = (
        f"<ErrorResponse><Error><Code>{code}</Code><Message>no</Message></Error>"
        "<RequestId>1</RequestId></ErrorResponse>"
    )
    return replace(ask("DescribeLoadBalancers", ELBV2), status=status, reply=reply.encode())


class Requests(Case):
    def test_right_ones_pass(self) -> None:
        self.expect(ask("DescribeInstances", EC2, "Filter.1.Name=a&Filter.1.Value.1=b"))
        self.expect(ask("DescribeLoadBalancers", ELBV2, "Names.member.1=a&PageSize=400"))
        self.expect(ask("DescribeLoadBalancers", ELB, "LoadBalancerNames="))
        self.expect(ask("GetCallerIdentity", STS))

    def test_the_action_version_and_method_must_exist(self) -> None:
        self.expect(ask("DescribeInstance", EC2), "request calls no operation")
        self.expect(ask("DescribeInstances", "2016-11-16"), "request calls no operation")
        self.expect(ask("DescribeTargetGroups", ELB), "request calls no operation")
        self.expect(replace(ask("GetCallerIdentity", STS), path="/a"), "request calls no operation")

    def test_parameters_are_known_and_complete(self) -> None:
        self.expect(ask("DescribeInstances", EC2, "Filters.1.Name=a"), "request.Filters is unknown")
        self.expect(ask("DeleteRoute", EC2), "request.RouteTableId is missing")
        self.expect(
            ask("DeregisterTargets", ELBV2, "TargetGroupArn=a&Targets.member.1.Port=1"),
            "request.Targets[].Id is missing",
        )
        self.expect(
            ask("DeleteRoute", EC2, "RouteTableId=a&RouteTableId=b"), "request repeats a parameter"
        )

    def test_lists_are_spelt_as_the_protocol_says(self) -> None:
        self.expect(
            ask("DescribeInstances", EC2, "InstanceId.0=a"),
            "request.InstanceId has items that are not numbered from 1",
        )
        self.expect(ask("DescribeInstances", EC2, "InstanceId=a"), "request.InstanceId is no array")
        self.expect(
            ask("DescribeLoadBalancers", ELBV2, "Names.1=a"),
            "request.Names has items without .member",
        )

    def test_types_enums_limits_and_patterns(self) -> None:
        for form, flaw in [
            ("Port=http", "Port is no integer"),
            ("Port=65536", "Port has a value above 65535"),
            ("Port=0", "Port has a value below 1"),
            ("HealthCheckEnabled=True", "HealthCheckEnabled is no boolean"),
            ("Protocol=tcp", "Protocol is 'tcp', which its enum lacks"),
            (f"Tags.member.1.Key={'k' * 129}", "Tags[].Key has a length above 128"),
            ("Tags.member.1.Key=a,b", "Tags[].Key does not match its pattern"),
        ]:
            with self.subTest(form):
                self.expect(ask("CreateTargetGroup", ELBV2, f"Name=a&{form}"), f"request.{flaw}")


class Replies(Case):
    def test_right_ones_pass(self) -> None:
        self.expect(instances(""))
        self.expect(instances("<item><sourceDestCheck>true</sourceDestCheck><tagSet/></item>"))
        self.expect(refusal(400, "LoadBalancerNotFound"))
        self.expect(refusal(400, "Throttling"))

    def test_fields(self) -> None:
        for item, flaw in [
            ("<member/>", " has items that are no <item>"),
            ("<item><InstanceId>a</InstanceId></item>", "[].InstanceId is unknown"),
            ("<item><vpcId>a</vpcId><vpcId>b</vpcId></item>", "[].vpcId is repeated"),
            ("<item><launchTime>today</launchTime></item>", "[].launchTime is no date-time"),
            (
                "<item><instanceState>running</instanceState></item>",
                "[].instanceState is no object",
            ),
        ]:
            with self.subTest(item):
                self.expect(instances(item), f"reply.reservationSet[].instancesSet{flaw}")

    def test_the_envelope(self) -> None:
        right = instances("")
        self.expect(replace(right, reply=right.reply[:-1]), "reply has no XML body")
        self.expect(
            replace(right, reply=right.reply.replace(EC2.encode(), b"2014-01-01")),
            "reply is no DescribeInstancesResponse of this API",
        )

    def test_an_error_is_one_of_the_actions_with_its_status(self) -> None:
        self.expect(
            refusal(400, "TooManyTags"), "reply has the error TooManyTags, which the action lacks"
        )
        self.expect(
            refusal(404, "LoadBalancerNotFound"), "reply has LoadBalancerNotFound with status 404"
        )
