"""Puts a route on an OpOverload and its packet, and takes it off again.

This module owns all that we change in torch's operators: the attribute ROUTE, and the C slot of the
two classes that reads it. csrc/operator/binding/call_slot.cpp says what its values mean.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import types
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from ..native import lock, required_native, unseen
from ..schema.signature import Signature
from ..torch_internals import has_torchs_call, names, only_calls_its_op
from .describe import Spec

if TYPE_CHECKING:
    from ..native_types import Route

ROUTE = "_direct_route"
# Makes the function that is called in place of an overload or a packet.
Observer = Callable[[Any, list["Attachment"]], Callable[..., Any]]

_attachments: dict[int, Attachment] = {}  # by the id of the overload, which each keeps alive
# Other people's operators that undo() has taken off, and None for those that can have no route.
_resting: dict[Any, Attachment | None] = {}
_deletions: list[None] = []  # one for each time that we have heard of some, since the last search
_newcomer_hooks: list[Callable[[Any], None]] = []
_passed_over: list[Any] = []  # the overloads and packets that the hooks have seen
_observers: list[Observer] = []  # at most one


def find_packet(name: str) -> Any:
    """From "namespace::name" or "namespace::name.overload"."""
    namespace, _, rest = name.partition("::")
    return getattr(getattr(torch.ops, namespace), rest.partition(".")[0])


def find_overload(name: str) -> Any:
    return getattr(find_packet(name), name.partition(".")[2] or "default")


def has_overload(name: str) -> bool:
    with contextlib.suppress(AttributeError):
        return find_overload(name) is not None
    return False


def overloads_of(operator: Any) -> list[Any]:
    """A packet's, in the order in which torch tries them. One that was deleted is None."""
    if not isinstance(operator, names().packet_type):
        return [operator]
    return [getattr(operator, name, None) for name in operator.overloads()]


def attachment_of(overload: object) -> Attachment | None:
    return _attachments.get(id(overload))


def all_attachments() -> list[Attachment]:
    return [*_attachments.values()]


def leading_attachments(operator: Any) -> list[Attachment]:
    """Torch would try an overload that has no route before the later ones."""
    return [*itertools.takewhile(bool, map(attachment_of, overloads_of(operator)))]  # type: ignore[list-item]


def _publish(operator: Any) -> None:
    if not (attachments := leading_attachments(operator)):
        vars(operator).pop(ROUTE, None)
    elif _observers:
        vars(operator)[ROUTE] = _observers[0](operator, attachments)
    else:
        ending = [] if only_calls_its_op(operator) else [None]
        vars(operator)[ROUTE] = (*(each.route for each in attachments), *ending)


def _update_classes() -> None:
    for cls in (type(torch.ops), type(torch.ops.aten)):
        if (
            hasattr(cls, "__getattr__")
            and cls.__getattribute__ is types.ModuleType.__getattribute__
        ):
            required_native().take_lookups(cls, bool(_attachments or _newcomer_hooks))
    for cls in (names().overload_type, names().packet_type):
        if _attachments or _newcomer_hooks:
            default = True if _newcomer_hooks else None
            if vars(cls).get(ROUTE, False) is not default:
                setattr(cls, ROUTE, default)
            # Someone else's __call__ must go on seeing every call.
            if has_torchs_call(cls):
                required_native().take_calls(cls, True)
        elif ROUTE in vars(cls):
            required_native().take_calls(cls, False)
            delattr(cls, ROUTE)


def _call_by_name(name: str, as_packet: bool, /, *args: Any, **kwargs: Any) -> Any:
    return (find_packet if as_packet else find_overload)(name)(*args, **kwargs)


def _forget_deleted() -> None:
    """Nobody may call a deleted operator again, which would be the other way to notice it."""
    _deletions.extend([None] * required_native().take_deletions())
    # The search goes through all operators, so with many of those it waits for more deletions.
    if _deletions and 64 * len(_deletions) >= len(_attachments):
        _deletions.clear()
        _resting.clear()
        for attachment in all_attachments():
            if not attachment.route.is_alive():
                attachment.detach()


def _renew(reference: Callable[[], Attachment | None]) -> None:
    with lock:
        attachment = reference()
        if attachment is not None and attachment.is_attached:
            if attachment.route.is_alive():
                attachment.replace_route()
            else:
                attachment.detach()


class Attachment:
    route: Route

    def __init__(
        self,
        overload: Any,
        signature: Signature | None = None,
        on_change: Callable[[Route | None], None] | None = None,
        is_active: bool = True,
    ) -> None:
        """`signature` and `on_change` are for an operator of our custom_op."""
        self.overload, self._on_change = overload, on_change
        # An inactive route serves no call. It lasts only as long as the observer that asks it.
        self.is_active = is_active
        # By a weak reference, since the collector cannot see through the library's wrapper.
        self.renew = functools.partial(unseen(_renew), weakref.ref(self))
        with lock:
            _forget_deleted()
            self.spec = Spec(overload, signature, self.renew)
            self.route = required_native().Route(self.spec)
            _attachments[id(overload)] = self
            _update_classes()
            self._announce(self.route)

    @property
    def is_ours(self) -> bool:
        return self._on_change is not None

    @property
    def is_attached(self) -> bool:
        return attachment_of(self.overload) is self

    def _announce(self, route: Route | None) -> None:
        _publish(self.overload)
        _publish(self.overload.overloadpacket)
        if self._on_change is not None:
            self._on_change(None if _observers else route)

    def replace_route(self) -> None:
        self.route = required_native().Route(self.spec)
        self._announce(self.route)

    def detach(self) -> None:
        with lock:
            if not self.is_attached:
                return
            del _attachments[id(self.overload)]
            self._announce(None)
            if self.is_ours and not self.route.is_alive():
                # Torch's own call of a deleted operator reads freed memory. A compiled graph may
                # hold this one, and gets whatever has the name now.
                successor = functools.partial(_call_by_name, self.spec.signature.name)
                vars(self.overload)[ROUTE] = functools.partial(successor, False)
                vars(self.overload.overloadpacket)[ROUTE] = functools.partial(successor, True)
            else:
                _update_classes()


def attach_to_foreign(operator: Any, is_active: bool) -> None:
    """To all overloads of its packet, since a call of the packet chooses among them."""
    for overload in overloads_of(getattr(operator, "overloadpacket", operator)):
        if (attachment := attachment_of(overload)) is not None:
            attachment.is_active |= is_active
        elif overload is None:
            continue
        elif overload not in _resting:
            _resting[overload] = None
            # This runs inside the user's call, which works without us.
            with contextlib.suppress(Exception):
                Attachment(overload, is_active=is_active)
                del _resting[overload]
        elif (attachment := _resting[overload]) is not None:
            attachment.is_active = is_active
            _move([attachment], to_rest=False)


def _move(attachments: list[Attachment], to_rest: bool) -> None:
    """A resting attachment keeps its route, so that a `with` block around each step is cheap."""
    for each in attachments:
        if to_rest:
            _resting[each.overload] = _attachments.pop(id(each.overload))
        elif _resting.pop(each.overload) and each.route.is_alive():
            _attachments[id(each.overload)] = each
    overloads = [each.overload for each in attachments]
    for operator in (*overloads, *{each.overloadpacket for each in overloads}):
        _publish(operator)
    _update_classes()


def select_foreign(is_active: Callable[[str], bool]) -> None:
    """Of the other people's operators that we have met, only those of these namespaces stay on."""
    foreign = [
        each for each in (*all_attachments(), *_resting.values()) if each and not each.is_ours
    ]
    is_active = functools.cache(is_active)
    for each in foreign:
        each.is_active = is_active(each.spec.name.partition("::")[0])
    _move([each for each in foreign if each.is_active and not each.is_attached], to_rest=False)
    _rest_the_inactive()


def _rest_the_inactive() -> None:
    if not _observers:
        _move([each for each in all_attachments() if not each.is_active], to_rest=True)


def meet_newcomer(operator: Any) -> None:
    """Shows an overload or a packet to the hooks, which may attach routes to it."""
    with lock:
        for hook in _newcomer_hooks:
            hook(operator)
        if _newcomer_hooks and ROUTE not in vars(operator):
            _publish(operator)
            vars(operator).setdefault(ROUTE, None)
            _passed_over.append(operator)


def set_newcomer_hook(hook: Callable[[Any], None], is_wanted: bool) -> None:
    """The hook gets each overload and packet at its first call from now on."""
    with lock:
        (_newcomer_hooks.append if is_wanted else _newcomer_hooks.remove)(hook)
        while _passed_over:
            if (fields := vars(_passed_over.pop())).get(ROUTE, False) is None:
                del fields[ROUTE]
        required_native().set_newcomer_hook(_unseen_meeting() if _newcomer_hooks else None)
        _update_classes()


def set_observer(observer: Observer | None) -> None:
    """From now on, each operator with a route is called through the observer."""
    with lock:
        if observer and _observers:
            raise RuntimeError("a profile is running already; end it first")
        _observers[:] = [observer] if observer else []
        _rest_the_inactive()
        for attachment in all_attachments():
            attachment.renew()


@functools.cache
def _unseen_meeting() -> Callable[[Any], None]:
    return unseen(meet_newcomer)
