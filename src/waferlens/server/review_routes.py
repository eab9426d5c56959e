"""The HTTP routes for listing, viewing and labelling review items."""

from typing import Annotated, Any

from fastapi import APIRouter, Depends, Path, Query, Response
from pydantic import BaseModel, Field, StringConstraints

from waferlens.core.errors import UsageError
from waferlens.station import page_state
from waferlens.station.gallery import ItemFilter
from waferlens.station.item_images import ImageLayer, render_item_image, render_item_thumbnail
from waferlens.station.similarity import group_similar_items
from waferlens.station.station import Station

_MAX_GROUPED_ITEMS = 400
_SQLITE_INTEGER_LIMIT = 2**63

PrintableName = Annotated[
    str, StringConstraints(strip_whitespace=True, min_length=1, max_length=100, pattern=r"^[^\x00-\x1f]*$")
]
FilterQuery = Annotated[ItemFilter, Depends()]
PathId = Annotated[int, Path(ge=0, lt=_SQLITE_INTEGER_LIMIT)]
Coordinate = Annotated[float, Field(allow_inf_nan=False)]


class AuthorBody(BaseModel):
    author: PrintableName


class DrawnBox(BaseModel):
    label: PrintableName
    box: list[Coordinate] = Field(min_length=4, max_length=4)


class DecisionBody(AuthorBody):
    items: list[Annotated[int, Field(ge=0, lt=_SQLITE_INTEGER_LIMIT)]] = Field(min_length=1, max_length=5000)
    label: PrintableName | None = None
    boxes: list[DrawnBox] | None = None


def create_review_router(station: Station) -> APIRouter:
    router = APIRouter(prefix="/api")

    @router.get("/state")
    def get_state() -> dict[str, Any]:
        """Get the classes, the filter options, the item counts and the drift status."""
        return page_state.get_page_state(station)

    @router.get("/items")
    def list_items(
        item_filter: FilterQuery,
        offset: Annotated[int, Query(ge=0, lt=_SQLITE_INTEGER_LIMIT)] = 0,
        limit: Annotated[int, Query(ge=1, le=1000)] = 60,
    ) -> dict[str, Any]:
        """List the matching items, highest review priority first."""
        return station.gallery.get_page(item_filter, offset, limit)

    @router.get("/groups")
    def list_grouped_items(item_filter: FilterQuery) -> dict[str, Any]:
        """List the matching items of highest review priority, grouped by visual similarity."""
        page = station.gallery.get_page(item_filter, 0, _MAX_GROUPED_ITEMS)
        cards = page["items"]
        groups = group_similar_items(station.items.get_items([card["id"] for card in cards]))
        grouped_cards = [
            cards[card_index] | {"group": group_index}
            for group_index, group in enumerate(groups)
            for card_index in group
        ]
        return page | {"items": grouped_cards}

    @router.get("/map")
    def get_wafer_map(item_filter: FilterQuery) -> dict[str, Any] | None:
        return page_state.get_wafer_map(station, item_filter)

    @router.get("/items/{item_id}")
    def get_item(item_id: PathId) -> dict[str, Any]:
        """Get an item's images, boxes and decision history."""
        return page_state.get_item_details(station, item_id)

    @router.get("/items/{item_id}/thumbnail", response_class=Response)
    def get_thumbnail(item_id: PathId) -> Response:
        return _create_jpeg_response(render_item_thumbnail(station.items.get_item(item_id)))

    @router.get("/items/{item_id}/picture", response_class=Response)
    def get_picture(
        item_id: PathId,
        image: Annotated[int, Query(ge=0)] = 0,
        layer: ImageLayer = "image",
        region: Annotated[list[Coordinate] | None, Query(min_length=4, max_length=4)] = None,
        side: Annotated[int, Query(ge=16, le=4096)] = 2048,
    ) -> Response:
        item = station.items.get_item(item_id)
        if image >= len(item.results):
            raise UsageError(f"Item {item_id} has no image {image}; its last image is {len(item.results) - 1}.")
        box = (region[0], region[1], region[2], region[3]) if region else None
        return _create_jpeg_response(render_item_image(item, item.results[image], layer, box, side, station.model))

    @router.post("/decisions")
    def record_decisions(body: DecisionBody) -> dict[str, int]:
        """Assign `label` or `boxes` to items, or confirm them if both are omitted. Responds after syncing to disk."""
        boxes = None
        if body.boxes is not None:
            if len(body.items) > 1 or body.label:
                raise UsageError(
                    "`boxes` requires exactly one item and no `label`, because each box has its own label."
                )
            boxes = [box.model_dump() for box in body.boxes]
        items = station.items.get_items(list(dict.fromkeys(body.items)))
        known_classes = station.list_classes(station.decisions.list_labels())
        decision_count = station.decisions.record_decisions(
            items, body.author, body.label, boxes, known_classes, station.clean_classes
        )
        return {"decided": decision_count}

    @router.post("/undo")
    def undo_decision(body: AuthorBody) -> dict[str, list[int]]:
        """Undo the author's latest decision."""
        return {"items": station.decisions.undo_last_action(body.author)}

    return router


def _create_jpeg_response(content: bytes) -> Response:
    return Response(content, headers={"Cache-Control": "private, max-age=300"}, media_type="image/jpeg")
