"""AccessService: makes, lists and revokes tokens and grants."""

import asyncio
import dataclasses
import logging
import time

import grpc

from quadriga.coordinator.access.tokens import Token, parse_token
from quadriga.coordinator.api import grants, paging
from quadriga.coordinator.api.authorization import current_caller
from quadriga.coordinator.api.messages import token_message
from quadriga.coordinator.api.statuses import Context, PreconditionError, StatusError
from quadriga.coordinator.election import Election
from quadriga.coordinator.leader import Leader
from quadriga.coordinator.model.accounts import Grant
from quadriga.coordinator.store.write_batch import token_batch
from quadriga.v1 import access_service_pb2 as pb
from quadriga.v1 import access_service_pb2_grpc
from quadriga.wire.security.tokens import Role, check_holder

log = logging.getLogger(__name__)


class AccessService(access_service_pb2_grpc.AccessServiceServicer):
    def __init__(self, election: Election, private_since: float | None) -> None:
        self._election, self._authorizer = election, election.authorizer
        self._private_since = private_since
        self._changing = asyncio.Lock()

    async def WhoAmI(self, request: pb.WhoAmIRequest, context: Context) -> pb.WhoAmIResponse:
        token = current_caller().token
        response = pb.WhoAmIResponse(token=token_message(token) if token else None)
        if self._private_since is not None:
            response.private_since.FromMicroseconds(int(self._private_since * 1e6))
        return response

    async def CreateToken(
        self, request: pb.CreateTokenRequest, context: Context
    ) -> pb.CreateTokenResponse:
        token = parse_token(
            sha256=request.sha256, name=request.name, role=request.role, create_time=time.time()
        )
        # Without the shield, a caller who hangs up could leave the token stored but not loaded.
        token = await asyncio.shield(self._create(token))
        return pb.CreateTokenResponse(token=token_message(token))

    async def ListTokens(
        self, request: pb.ListTokensRequest, context: Context
    ) -> pb.ListTokensResponse:
        self._require_leader()
        size = paging.page_size(request.page_size, 50, 1_000)
        after = paging.read_token(request.page_token, "tokens", first="")
        rest = [token for _, token in sorted(self._authorizer.tokens.items()) if token.id > after]
        response = pb.ListTokensResponse(tokens=map(token_message, rest[:size]))
        if len(rest) > size:
            response.next_page_token = paging.make_token("tokens", rest[size - 1].id)
        return response

    async def RevokeToken(
        self, request: pb.RevokeTokenRequest, context: Context
    ) -> pb.RevokeTokenResponse:
        token = await asyncio.shield(self._revoke(request.id))
        return pb.RevokeTokenResponse(token=token_message(token))

    async def AddGrant(self, request: pb.AddGrantRequest, context: Context) -> pb.AddGrantResponse:
        leader = self._require_leader()
        grant = grants.added(self._grant_of(leader, request.user), request)
        return pb.AddGrantResponse(grant=await self._set_grant(leader, request.user, grant))

    async def RevokeGrant(
        self, request: pb.RevokeGrantRequest, context: Context
    ) -> pb.RevokeGrantResponse:
        leader = self._require_leader()
        grant = grants.revoked(self._grant_of(leader, request.user), request)
        return pb.RevokeGrantResponse(grant=await self._set_grant(leader, request.user, grant))

    async def ListGrants(
        self, request: pb.ListGrantsRequest, context: Context
    ) -> pb.ListGrantsResponse:
        leader = self._require_leader()
        size = paging.page_size(request.page_size, 50, 1_000)
        after = paging.read_token(request.page_token, "grants", first="")
        accounts = leader.cluster.accounts
        rest = sorted(user for user in accounts.by_user if user > after and accounts.grant_of(user))
        page = paging.within_page_bytes(
            grants.message(user, accounts.grant_of(user)) for user in rest[:size]
        )
        response = pb.ListGrantsResponse(grants=page)
        if len(page) < len(rest):
            response.next_page_token = paging.make_token("grants", page[-1].user)
        await leader.durable()
        return response

    def _grant_of(self, leader: Leader, user: str) -> Grant:
        if check_holder(user) not in (token.name for token in self._authorizer.tokens.values()):
            message = f"No token has the name {user}. See `quadriga tokens list`."
            raise StatusError(grpc.StatusCode.NOT_FOUND, "USER_NOT_FOUND", message)
        return leader.cluster.accounts.grant_of(user)

    async def _set_grant(self, leader: Leader, user: str, grant: Grant) -> pb.Grant:
        leader.cluster.set_grant(user, grant, leader.now())
        log.info("%s set the grant of %s to %s", current_caller().name, user, grant or "nothing")
        await leader.scheduled()
        await leader.durable()
        return grants.message(user, grant)

    async def _create(self, token: Token) -> Token:
        async with self._changing:
            leader = self._require_leader()
            if not (known := self._find(token.id)):
                return await self._save(leader, token)
            if known != dataclasses.replace(token, create_time=known.create_time):
                message = f"Token {token.id} exists already. Draw a new one."
                raise StatusError(grpc.StatusCode.ALREADY_EXISTS, "TOKEN_EXISTS", message)
            return known

    async def _revoke(self, token_id: str) -> Token:
        async with self._changing:
            leader = self._require_leader()
            if not (token := self._find(token_id)):
                # The id is not repeated, since it may be the token itself.
                message = "No token has that id. See `quadriga tokens list`."
                raise StatusError(grpc.StatusCode.NOT_FOUND, "TOKEN_NOT_FOUND", message)
            if token.is_revoked:
                return token
            valid = [other for other in self._authorizer.tokens.values() if not other.is_revoked]
            if [other for other in valid if other.role is Role.ADMIN] == [token]:
                message = f"Token {token.id} is the last admin's token. Create another first."
                raise PreconditionError("LAST_ADMIN", message)
            return await self._save(leader, dataclasses.replace(token, revoke_time=time.time()))

    async def _save(self, leader: Leader, token: Token) -> Token:
        await leader.write(token_batch([token]))
        self._authorizer.load([*self._authorizer.tokens.values(), token])
        if token.role is Role.ADMIN:
            leader.cluster.accounts.admins = self._authorizer.admins()
            leader.cluster.apply_grants()
            leader.publish()
        verb = "revoked" if token.is_revoked else "created"
        by = current_caller().name
        log.info("%s %s token %s (%s, %s)", by, verb, token.id, token.name, token.role)
        return token

    def _find(self, token_id: str) -> Token | None:
        tokens = self._authorizer.tokens.values()
        return next((token for token in tokens if token.id == token_id), None)

    def _require_leader(self) -> Leader:
        if self._authorizer.is_open:
            raise PreconditionError(
                "NOT_SECURED",
                "This coordinator checks no tokens. Run `quadriga secure`, and start it with "
                "--credentials.",
            )
        self._authorizer.confirm(current_caller())
        return self._election.require_leader()
