"""The kinds of value that suite files, plan files and the command line share."""

from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo

from trainmark.plan.files import Integer, absolute, one_of
from trainmark.worker.protocol import PRECISIONS, SIZES


class DataPath(BaseModel):
    model_config = ConfigDict(frozen=True)

    name: str  # as the user typed it
    path: str


def is_file_name(workload: str) -> bool:
    return workload.lower().endswith(".py")


def _data(value: Any, info: ValidationInfo) -> Any:
    return DataPath(name=value.strip(), path=absolute(value, info)) if isinstance(value, str) else value


def _workload(name: str, info: ValidationInfo) -> str:
    return absolute(name, info) if is_file_name(name) else name


Count = Annotated[Integer, Field(ge=1, le=2**31)]
Size = Annotated[str, one_of(SIZES)]
Precision = Annotated[str, one_of(PRECISIONS)]
Data = Annotated[DataPath, BeforeValidator(_data)]
WorkloadName = Annotated[str, AfterValidator(_workload)]
